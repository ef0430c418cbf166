"""Events, the hooks that take them, recording, and aligning two recordings."""
