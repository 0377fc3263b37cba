"""The operations that kernel functions are written in, and their tracing into programs."""
