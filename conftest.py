def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Leave out the tests that are marked `cluster` or `slow`.")
    parser.addoption("--seeds", help="Run these seeds of the simulation: a count, or FIRST:END. The default is 300.")
