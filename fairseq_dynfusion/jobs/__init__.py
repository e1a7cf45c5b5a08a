"""Resumable jobs, run locally or on Slurm, for ``dynfusion run`` and ``dynfusion adapt``.

``training.run_training`` runs one ``fairseq-train`` command, and ``scheduler.run_jobs`` a graph of
jobs. ``config.ExecutorConfig`` selects the ``local`` or ``slurm`` executor, which starts one
``worker`` process per job.
"""
