"""Hides Ray from the processes of a test that is not marked `cluster`, so that the quick tests cannot start it."""

raise RuntimeError("this test starts Ray, so mark it with @pytest.mark.cluster")
