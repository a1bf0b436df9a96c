"""The gRPC interface of clusterctl: its `.proto` files and the stubs generated from them."""
