"""These modules implement the public Python API. Import its names from `clusterctl`."""
