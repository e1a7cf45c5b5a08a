"""Builds the package together with the start-up file that patches fairseq."""

import re
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

PROJECT_ROOT = Path(__file__).parent
STARTUP_FILE = "fairseq_dynfusion_compat.pth"
PACKAGE_SOURCE = (PROJECT_ROOT / "fairseq_dynfusion/__init__.py").read_text(encoding="utf-8")
VERSION = re.search(r'__version__ = "(.+)"', PACKAGE_SOURCE)[1]


class BuildWithStartupFile(build_py):
    """Puts the ``.pth`` file in the root of the wheel, which is installed in site-packages."""

    def run(self):
        super().run()
        # An editable wheel takes files from the install directory, not the build directory.
        editable = self.editable_mode
        wheel_root = (
            self.get_finalized_command("install").install_lib if editable else self.build_lib
        )
        self.mkpath(wheel_root)
        self.copy_file(str(PROJECT_ROOT / STARTUP_FILE), str(Path(wheel_root) / STARTUP_FILE))


setup(
    name="fairseq-dynfusion",
    version=VERSION,
    description="Language-model fusion for fairseq translation models",
    long_description=(PROJECT_ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.12",
    packages=find_packages(include=["fairseq_dynfusion*"]),
    py_modules=["fairseq_dynfusion_compat"],
    package_data={"": ["templates/*", "*.yaml"]},
    install_requires=[
        "fairseq==0.12.2",
        "torch>=2.11",
        "numpy>=2.5",
        "sacrebleu>=2.6",
        "sentencepiece>=0.2.2",
        "mecab-python3>=1.0.12",
        "ipadic>=1.0",
        "sacremoses>=0.2",
        "subword-nmt>=0.3.8",
        "tqdm>=4.70",
        "xopen>=2.1",
        "langcodes[data]>=3.5",
        "py3langid>=0.4",
        "regex>=2027.1",
        "pyyaml>=6.0",
        "submitit>=1.5",
        "pydantic>=2.14",
        "tabulate[widechars]>=0.10",
        "jinja2>=3.1",
        "sentencex>=1.0.32",
        "babel>=2.19",
        "unicode-rbnf>=2.5",
        "srt>=3.5.3",
        "webvtt-py>=1.0.1",
    ],
    extras_require={
        "hf": ["transformers>=5.27", "peft>=0.22"],
        "plots": ["matplotlib>=3.11"],
        "test": [
            "pytest",
            "pytest-xdist",
            "hypothesis",
            "ruff",
            "mypy",
            "cython",
            "import-linter",
            "ctranslate2",
        ],
    },
    entry_points={"console_scripts": ["dynfusion = fairseq_dynfusion.cli:main"]},
    cmdclass={"build_py": BuildWithStartupFile},
)
