"""What both roles of a worker share: the step loop, the link, and moving KV."""
