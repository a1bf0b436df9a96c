"""The recurrent layer of Qwen3.5 and Qwen3-Next."""
