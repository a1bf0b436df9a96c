"""These modules move KV between a worker's pool and the stores."""
