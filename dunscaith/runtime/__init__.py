"""What runs inside an allocation: the supervisor, and a shim before each task."""
