"""Build the jobs that a recipe's systems require.

A job's directory name contains a digest of its command, which names its dependencies' directories,
and of the files that the recipe's flags name. Identical jobs are thus shared, and changed ones
rerun. Changing how a digest is computed would invalidate every existing work directory.
"""

from __future__ import annotations

import functools
import itertools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..io.digest import compute_digest, find_input_paths, hash_content
from ..jobs.job import DONE_FILE, Command, Job
from ..jobs.worker import PACKAGE_DIRECTORY
from .arguments import STEP_COMMAND, hash_arguments
from .config import Recipe, SystemConfig
from .corpora import Corpus


class ExperimentCondition(NamedTuple):
    """The conditions under which systems are compared."""

    direction: str
    vocabulary: str
    seed: int

    def reverse_direction(self) -> ExperimentCondition:
        return self._replace(direction="-".join(reversed(self.direction.split("-"))))


class ModelArtifact(NamedTuple):
    path: str
    job: Job  # writes ``path``


@dataclass(frozen=True)
class SystemRun:
    """The jobs of one system under one condition."""

    system: str
    condition: ExperimentCondition
    data_job: Job
    models: list[ModelArtifact]  # more than one for an ensemble
    candidate_lms: list[ModelArtifact]
    tuning_job: Job
    final_job: Job  # translates the reported split

    @property
    def name(self) -> str:
        direction, vocabulary, seed = self.condition
        return f"{direction}.{vocabulary}.{self.system}.{seed}"


class JobGraph:
    """Reads ``work_directory`` to find prepared data, and writes nothing."""

    def __init__(self, recipe: Recipe, corpus: Corpus, work_directory: Path) -> None:
        self.recipe, self.corpus, self.work_directory = recipe, corpus, work_directory
        self.data_jobs: dict[str, Job] = {}
        self._data_scripts: dict[str, str] = {}  # the script that prepares each data directory
        self._decoding_gpu_count = min(recipe.gpus_per_job, 1)
        self._hash_content = functools.cache(hash_content)
        self._get_translator = functools.cache(self._build_translator)
        grid = recipe.seeds, recipe.directions, recipe.vocabularies, recipe.systems
        self.runs = [
            self._build_run(system, ExperimentCondition(direction, vocabulary, seed))
            for seed, direction, vocabulary, system in itertools.product(*grid)
            if recipe.supports_vocabulary(system, vocabulary)
        ]

    def validate_prepared_data(self, job: Job) -> None:
        """Reject a data directory that a concurrent invocation prepared with another script."""
        expected_script = self._data_scripts.get(job.directory)
        if expected_script and job.read_script(self.work_directory) != expected_script:
            raise self._create_mismatch_error(job)

    def _hash_inputs(self, *flags: str) -> list[str]:
        """Return the content hash of each file and directory that the recipe's ``flags`` name."""
        paths = map(Path, find_input_paths(flags, self.work_directory))
        # Prepared data may not exist yet, and its script is already part of the digest.
        prepared = {self.work_directory / directory for directory in self.data_jobs}
        return [self._hash_content(x) for x in paths if prepared.isdisjoint([x, *x.parents])]

    def _hash_job(self, data_job: Job, *arguments: str) -> str:
        return hash_arguments(self._data_scripts[data_job.directory], *arguments)

    def _build_run(self, name: str, condition: ExperimentCondition) -> SystemRun:
        recipe, system = self.recipe, self.recipe.variants[name]
        seeds = range(condition.seed, condition.seed + system.ensemble)
        models = [self._get_translator(name, condition._replace(seed=seed)) for seed in seeds]
        data_job = self._get_data_job(condition)
        lms = [self._build_lm(lm_name, condition) for lm_name in system.candidate_lms]
        dependencies = [data_job, *(model.job for model in (*models, *lms))]
        checkpoints = ["--model", *(model.path for model in models)]
        options = ["--tune", system.tuning_level, *recipe.tune_flags, *system.tune_flags]
        input_hashes = self._hash_inputs(*options, *recipe.decode_flags)
        for lm in lms:
            options += ["--shallow-lm", lm.path]
        if system.channel:
            channel = self._get_translator(system.channel, condition.reverse_direction())
            channel_data = self._get_data_job(condition.reverse_direction())
            options += ["--channel-model", channel.path, "--channel-data", channel_data.directory]
            dependencies += [channel.job, channel_data]

        def format_name(data_directory: str) -> str:
            arguments = [*checkpoints, "--data", data_directory, *options, *recipe.decode_flags]
            return f"{_format_label(system, condition)}.{hash_arguments(*arguments, *input_hashes)}"

        # The shell pipeline tuned and tested in one job, on a tokenized copy of the data.
        legacy_name = format_name(f"{data_job.directory}/tokenized")
        legacy_job = Job(f"tests/{legacy_name}", [], dependencies)
        if recipe.until == "tables" and legacy_job.is_done(self.work_directory):
            return SystemRun(name, condition, data_job, models, lms, legacy_job, legacy_job)

        job_name = format_name(data_job.directory)
        tuning_directory, test_directory = f"tuning/{job_name}", f"tests/{job_name}"
        settings_path = f"{tuning_directory}/tune.json"
        model_flags = [*checkpoints, "--data", data_job.directory, *recipe.decode_flags]
        translate = [*STEP_COMMAND, "translate", *model_flags, "--settings", settings_path]
        tune = ["dynfusion", "tune", *model_flags, "--tokenized", *options]
        commands = [
            Command([*tune, "--output", settings_path, "--overwrite"]),
            Command([*translate, "--split", "valid", "--out", tuning_directory]),
        ]
        if system.fusion and len(models) == 1:
            inspect = ["dynfusion", "inspect", *model_flags, "--json"]
            commands.append(Command(inspect, stdout=f"{tuning_directory}/inspect.json"))
        kind = "with a channel" if system.channel else system.tuning_level
        create_job = functools.partial(Job, gpu_count=self._decoding_gpu_count, has_priority=True)
        tuning_job = create_job(tuning_directory, commands, dependencies, f"tune {kind}")
        command = Command([*translate, "--split", "test", "--out", test_directory])
        test_job = create_job(test_directory, [command], [tuning_job], f"test {kind}")
        final_job = tuning_job if recipe.until == "dev" else test_job
        return SystemRun(name, condition, data_job, models, lms, tuning_job, final_job)

    def _build_translator(self, name: str, condition: ExperimentCondition) -> ModelArtifact:
        recipe, system = self.recipe, self.recipe.variants[name]
        data_job = self._get_data_job(condition)
        flags = [*recipe.translators[system.translator or recipe.translator], *recipe.train_flags]
        input_hashes = self._hash_inputs(*flags, *system.flags)
        data_directory, dependencies = f"{data_job.directory}/translation", [data_job]

        def add_model(flag: str, model: ModelArtifact) -> None:
            flags.extend([flag, model.path])
            dependencies.append(model.job)

        if system.fusion:
            flags += ["--fusion", system.fusion]
        if system.has_fused_lm:
            add_model("--fusion-lm", self._build_lm(system.lm, condition))
        if system.prior:
            add_model("--lm-prior", self._build_lm(system.prior, condition))
        if system.init:
            add_model("--init-from", self._get_translator(system.init, condition))
        if system.back:
            dependencies.append(self._build_back_translation(system.back, condition))
            data_directory = dependencies[-1].directory
            flags[:0] = ["--upsample-primary", "1"]  # fairseq fails with its default of -1
        average_count = recipe.average if system.average is None else system.average
        arguments = [data_directory, *flags, *system.flags, "--seed", str(condition.seed)]
        label = _format_label(system, condition)
        kept_epochs = max(average_count, recipe.keep_epochs)
        model = self._build_training(label, arguments, input_hashes, dependencies, kept_epochs)
        if not average_count:
            return model
        directory = f"{model.job.directory}/average{average_count}"
        argv = ["dynfusion", "average", model.job.directory, "--last", str(average_count)]
        command = Command([*argv, "--out", f"{directory}/model.pt", "--overwrite"])
        job = Job(directory, [command], [model.job], "average", has_priority=True)
        return ModelArtifact(f"{directory}/model.pt", job)

    def _build_lm(self, name: str, condition: ExperimentCondition) -> ModelArtifact:
        config = self.recipe.language_models[name]
        data_job = self._get_data_job(condition, for_lm=True)
        data_directory, dependencies = f"{data_job.directory}/lm", [data_job]
        if config.text != "mono":
            data_directory = f"{data_job.directory}.lm.{config.text}"
            argv = [*STEP_COMMAND, "lm-text", data_job.directory, "--text", config.text]
            link_job = Job(
                data_directory,
                [Command([*argv, "--out", data_directory])],
                [data_job],
                "lm-text",
                has_priority=True,
                input_digest=self._hash_job(data_job),  # the directory name has no digest
            )
            dependencies.append(link_job)
        if config.kind == "ngram":
            arguments = ["ngram", data_directory, *config.flags]
            directory = f"models/{condition.direction}.ngram.{self._hash_job(data_job, *arguments)}"
            command = Command([*STEP_COMMAND, *arguments, "--out", f"{directory}/lm.arpa"])
            job = Job(directory, [command], dependencies, "ngram", has_priority=True)
            return ModelArtifact(f"{directory}/lm.arpa", job)
        seed = condition.seed if self.recipe.lm_seed is None else self.recipe.lm_seed
        task_flags = "--task", "language_modeling", "--sample-break-mode", "eos"
        arguments = [data_directory, *task_flags, *config.flags, "--seed", str(seed)]
        label, input_hashes = f"{condition.direction}.lm", self._hash_inputs(*config.flags)
        return self._build_training(label, arguments, input_hashes, dependencies, kept_epochs=0)

    def _build_training(
        self,
        label: str,
        arguments: list[str],
        input_hashes: list[str],
        dependencies: list[Job],
        kept_epochs: int,
    ) -> ModelArtifact:
        """Return the best checkpoint of a training. ``dependencies[0]`` prepares its data."""
        keep_flags = ["--keep-last-epochs", str(kept_epochs)]
        argv = [
            "fairseq-train",
            *arguments,
            *(keep_flags if kept_epochs else ["--no-epoch-checkpoints"]),
        ]
        gpu_count, run_flags = self.recipe.gpus_per_job, self.recipe.run_flags
        world_size = ["--distributed-world-size", str(max(gpu_count, 1))]
        if gpu_count > 1:  # multiplies the batch size, so it belongs in the digest
            argv, world_size = [*argv, *world_size], []
        input_hashes = [*input_hashes, *self._hash_inputs(*run_flags)]
        digest = self._hash_job(dependencies[0], *argv, *input_hashes)
        directory = f"models/{label}.{digest}"
        argv += ["--save-dir", directory, "--user-dir", str(PACKAGE_DIRECTORY)]
        command = Command([*argv, *world_size, *run_flags])
        kind = "lm" if label.endswith(".lm") else "translator"
        job = Job(directory, [command], dependencies, kind, gpu_count, has_priority=kind == "lm")
        return ModelArtifact(f"{directory}/checkpoint_best.pt", job)

    def _build_back_translation(self, name: str, condition: ExperimentCondition) -> Job:
        forward_data = self._get_data_job(condition)
        reverse_data = self._get_data_job(condition.reverse_direction())
        model = self._get_translator(name, condition.reverse_direction())
        arguments = ["backtranslate", forward_data.directory, "--model", model.path]
        arguments += ["--data", reverse_data.directory, *self.recipe.back_flags]
        input_hashes = self._hash_inputs(*self.recipe.back_flags)
        digest = self._hash_job(forward_data, *arguments, *input_hashes)
        directory = f"{forward_data.directory}.back.{digest}"
        command = Command([*STEP_COMMAND, *arguments, "--out", directory])
        dependencies = [forward_data, reverse_data, model.job]
        return Job(directory, [command], dependencies, "backtranslate", self._decoding_gpu_count)

    def _get_data_job(self, condition: ExperimentCondition, for_lm: bool = False) -> Job:
        """The directory name has no digest, so that the data can be prepared on another machine."""
        subword_type = condition.vocabulary.split("+")[-1 if for_lm else 0]
        directory = f"data/{condition.direction}.{subword_type}"
        if directory not in self.data_jobs:
            job = self._build_data_job(directory, condition.direction, subword_type)
            self.data_jobs[directory] = job
        return self.data_jobs[directory]

    def _build_data_job(self, directory: str, direction: str, subword_type: str) -> Job:
        source, target = direction.split("-")
        argv = ["dynfusion", "prepare", "--source-lang", source, "--target-lang", target]
        argv += ["--subword", "none" if subword_type == "word" else subword_type]
        argv += self.recipe.prepare_flags
        corpus = self.corpus.path or self.corpus.parent
        files = ["--train", f"{corpus}/train", "--valid", f"{corpus}/dev"]
        files += ["--test", f"{corpus}/test"]
        if self.corpus.has_mono(target):
            files += ["--mono", f"{corpus}/mono.{target}"]
        commands = [
            Command([*argv, *files, "--out", directory, "--overwrite"]),
            Command([*STEP_COMMAND, "words", directory]),
        ]
        input_hashes = self._hash_inputs(*self.recipe.prepare_flags)
        input_digest = compute_digest(*input_hashes) if input_hashes else ""
        job = Job(directory, commands, kind="prepare", has_priority=True, input_digest=input_digest)
        path, script = self.work_directory / directory, job.read_script(self.work_directory)
        if (path / "manifest.json").exists() and not script:
            raise InputError(
                f"{path} was not prepared by a recipe; move it away, and run with until=prepare."
            )
        if (path / DONE_FILE).exists():
            if not job.is_done(self.work_directory) or not _matches_script(script, argv, corpus):
                raise self._create_mismatch_error(job)
        elif self.corpus.path:
            script = job.script
        else:
            raise InputError(f"{path} is not prepared; pass the corpus directory with --corpus.")
        self._data_scripts[directory] = script
        return job

    def _create_mismatch_error(self, job: Job) -> InputError:
        return InputError(
            f"{self.work_directory / job.directory} was prepared from other files or with other "
            "flags (see its file 'command'); remove it, or use another work directory."
        )


def _format_label(system: SystemConfig, condition: ExperimentCondition) -> str:
    return f"{condition.direction}.{system.fusion or 'stock'}"


def _matches_script(stored_script: str, argv: Sequence[str], corpus_directory: str) -> bool:
    command = shlex.join(argv)
    if " --then tokenized " in stored_script:  # the shell pipeline had only this tokenization
        command = " ".join(argv).replace(" --tokenization thesis", "")
    return stored_script.startswith(f"{command} --train {corpus_directory}/")
