def pytest_addoption(parser):
    parser.addoption("--seeds", default="300", help="the simulation's seeds: a count, or FIRST:END")
