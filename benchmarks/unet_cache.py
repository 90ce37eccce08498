def share_skipped(sampler): return 0.6
