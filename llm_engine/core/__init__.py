"""The scheduler, the model runner, and the step driver that joins them."""
