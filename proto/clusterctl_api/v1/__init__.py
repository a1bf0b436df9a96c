"""Package `clusterctl.v1`. Run scripts/generate-stubs after changing a `.proto` file."""
