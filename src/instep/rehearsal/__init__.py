"""Plays CUDA on a CPU. It alters the job, so `instep run` never loads it."""
