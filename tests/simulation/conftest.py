def pytest_generate_tests(metafunc):
    """`--seeds 5000` runs the first 5,000 seeds, and `--seeds 77:78` just one."""
    if "seeds" in metafunc.fixturenames:
        default = "30" if metafunc.config.getoption("quick") else "300"
        first, _, end = (metafunc.config.getoption("seeds") or default).rpartition(":")
        seeds = range(int(first or 0), int(end))
        batches = [seeds[start : start + 100] for start in range(0, len(seeds), 100)]
        metafunc.parametrize("seeds", batches, ids=lambda batch: f"{batch.start}:{batch.stop}")
