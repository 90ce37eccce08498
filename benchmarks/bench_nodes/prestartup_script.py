"""Has ComfyUI see the size of the machine that benchmarks/main_memory.py makes. What is available is really so."""

import os

import psutil

if size := os.environ.get("BENCH_MAIN_MEMORY"):
    real = psutil.virtual_memory
    psutil.virtual_memory = lambda: (found := real())._replace(total=min(found.total, int(size)))
