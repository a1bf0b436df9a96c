"""This package translates OpenAI's Responses API onto the request path."""
