"""Run a recipe: build its job graph, execute it, and report the systems that finish."""

import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import InputError
from ..io.files import write_json, write_text
from ..io.lines import read_lines
from ..jobs.job import Command, Executor, Job, find_unfinished, sort_topologically
from ..jobs.progress import print_event
from ..jobs.scheduler import create_executor, run_jobs
from . import grammar
from .config import Recipe
from .corpora import Corpus
from .job_graph import JobGraph, SystemRun
from .results import build_result
from .rows import Result, build_rows
from .tables import render_all_tables

GENERATED_NOTICE = "GENERATED text from a small grammar, not a real corpus"


def run_recipe(
    recipe: Recipe,
    corpus_directory: Path | None,
    work_directory: Path,
    *,
    validate_commands: Callable[[Sequence[Command]], None],
    generate_corpus: bool = False,
    dry_run: bool = False,
) -> None:
    """Run ``recipe`` and print its tables or, with ``dry_run``, print its commands.

    Without ``corpus_directory`` or ``generate_corpus``, the data must already be prepared.
    """
    work_directory, languages = work_directory.resolve(), "-".join(recipe.directions).split("-")
    if work_directory.is_file():
        raise InputError(f"--work={work_directory} is a file; expected a directory.")
    if generate_corpus and (unknown := set(languages) - set(grammar.LANGUAGES)):
        raise InputError(
            f"the generated corpus has {', '.join(grammar.LANGUAGES)} and no {min(unknown)}; pass "
            "a directory of real text with --corpus."
        )
    with tempfile.TemporaryDirectory() as temporary_directory:
        if generate_corpus:
            grammar.write_corpus(corpus_directory := Path(temporary_directory))
        corpus = Corpus(corpus_directory, languages, recipe.corpus_flags)
        graph = JobGraph(recipe, corpus, work_directory)
        targets = [job for run in graph.runs for job in (run.data_job, run.final_job)]
        if recipe.until == "prepare":
            targets = list(graph.data_jobs.values())
        unfinished = find_unfinished(targets, work_directory)
        validate_commands([command for job in unfinished for command in job.commands])
        if dry_run:
            return print(_format_script(targets, work_directory))
        executor = create_executor(recipe, work_directory)
        work_directory.mkdir(parents=True, exist_ok=True)
        corpus.copy_to(work_directory)
    if generate_corpus:
        grammar.write_corpus(work_directory / "generated")

    for lang in dict.fromkeys(languages[1::2]):
        if corpus_directory and not corpus.has_mono(lang):
            print_event(f"{corpus_directory} has no mono.{lang}, so LMs train on train.{lang}.")
    if recipe.until == "prepare":
        run_jobs(targets, executor, graph.validate_prepared_data)
        unfinished = find_unfinished(targets, work_directory)
        return _raise_if_unfinished([job.directory for job in unfinished])

    results = _run_systems(graph, targets, executor)
    if finished := [results[run.name] for run in graph.runs if run.name in results]:
        tables = render_all_tables(build_rows(finished))
        print(tables, end="")
        tables_name = "dev.txt" if recipe.until == "dev" else "tables.txt"
        write_text(work_directory / tables_name, tables)
        if recipe.samples:
            print(f"\n{_format_samples(finished, recipe.samples, work_directory)}")
        source = " ".join([f"{corpus_directory}, read with", *recipe.corpus_flags])
        if generate_corpus or (recipe.samples and corpus_directory and recipe.corpus_flags):
            print(f"\nThese scores come from {GENERATED_NOTICE if generate_corpus else source}.")
        print_event(f"Models, logs and tables are in {work_directory}.")
    _raise_if_unfinished([run.name for run in graph.runs if run.name not in results])


def _run_systems(graph: JobGraph, targets: Sequence[Job], executor: Executor) -> dict[str, Result]:
    """Write each result as soon as its system finishes, so that it survives an interruption."""
    work_directory, results = graph.work_directory, {}
    result_directory = work_directory / ("dev" if graph.recipe.until == "dev" else "results")

    def get_result_path(run: SystemRun) -> Path:
        return result_directory / f"{run.name}.json"

    def collect_results(finished_job: Job | None = None) -> None:
        if finished_job:
            graph.validate_prepared_data(finished_job)
        for run in graph.runs:
            jobs = run.data_job, run.final_job
            if run.name not in results and all(job.is_done(work_directory) for job in jobs):
                results[run.name] = build_result(run, graph.recipe, work_directory)
                write_json(get_result_path(run), {"result": results[run.name]})

    for run in graph.runs:
        if not run.final_job.is_done(work_directory):  # any stored result is stale
            get_result_path(run).unlink(missing_ok=True)
    collect_results()
    run_jobs(targets, executor, collect_results)
    collect_results()
    return results


def _raise_if_unfinished(names: Sequence[str]) -> None:
    if names:
        raise InputError(f"unfinished: {' '.join(names)}. Fix the error above and rerun to resume.")


def _format_script(targets: Sequence[Job], work_directory: Path) -> str:
    """Return the commands of the unfinished jobs as a shell script, in topological order."""
    unfinished, jobs = find_unfinished(targets, work_directory), sort_topologically(targets)
    lines = [f"# {len(unfinished)} of {len(jobs)} jobs are to run."]
    lines += [f"cd {shlex.quote(str(work_directory))}"]
    lines += [f"# done: {job.directory}" for job in jobs if job.is_done(work_directory)]
    return "\n".join([*lines, *(f"\n# {job.directory}\n{job.script}" for job in unfinished)])


def _format_samples(results: Sequence[Result], sample_count: int, work_directory: Path) -> str:
    """Return the first ``sample_count`` translations of each system of the first condition."""
    first = results[0]
    split = "valid" if first["split"] == "dev" else "test"
    columns = {
        title: list(read_lines(work_directory / first["data"] / "raw" / f"{split}.{lang}"))
        for title, lang in zip(("Source", "Reference"), first["direction"].split("-"))
    }
    for result in results:
        if all(result[key] == first[key] for key in ("direction", "vocabulary", "seed")):
            columns[result["title"]] = (result["natural"] or result)["hypotheses"]
    width, lines = max(map(len, columns)), [f"{first['split'].capitalize()} sentences"]
    for texts in list(zip(*columns.values()))[:sample_count]:
        lines += ["", *(f"{title:<{width}}  {text}" for title, text in zip(columns, texts))]
    return "\n".join(lines)
