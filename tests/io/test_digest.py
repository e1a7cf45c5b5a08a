import shutil

from fairseq_dynfusion.io.digest import compute_digest, find_input_paths, hash_content


def test_file_hash_is_sha256(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")  # the test vector of FIPS 180
    assert hash_content(tmp_path / "file").startswith("ba7816bf8f01cfea414140de5dae2223")


def test_directory_digest_depends_on_content_but_not_on_location(tmp_path):
    directory = tmp_path / "lm"
    (directory / "nested").mkdir(parents=True)
    (tmp_path / "blob").write_text("old")
    (directory / "nested/weights").symlink_to(tmp_path / "blob")
    original = compute_digest(paths=[directory])
    assert compute_digest(paths=[shutil.copytree(directory, tmp_path / "copy")]) == original
    (directory / ".weights.cache").write_text("derived")
    (directory / "nested/cycle").symlink_to(directory)
    assert compute_digest(paths=[f"hf:{directory}"]) == original
    (tmp_path / "blob").write_text("new")
    assert compute_digest(paths=[directory]) != original


def test_digest_distinguishes_values_and_path_positions(tmp_path):
    assert compute_digest(paths=[tmp_path, None]) != compute_digest(paths=[None, tmp_path])
    assert compute_digest(paths=["hf:a/b"]) != compute_digest(paths=["hf:a/c"])
    assert compute_digest(3) != compute_digest(4)


def test_input_paths_are_found_in_every_flag_syntax(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abcde":
        (tmp_path / name).touch()
    arguments = "--lr 0.1 --embed a --lm=hf:b --log-file e --path c:d --restore-file missing"
    assert find_input_paths(arguments.split()) == ["a", "b", "c", "d"]
