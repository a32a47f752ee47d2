"""`@kernel` and `Compiled`: they join tracing, the passes, the back ends and the runtime."""
