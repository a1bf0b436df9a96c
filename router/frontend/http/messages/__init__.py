"""This package translates Anthropic's Messages API onto the request path."""
