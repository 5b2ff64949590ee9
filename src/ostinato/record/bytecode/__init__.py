"""All that the recorder knows of CPython's bytecode: its opcodes, its value stack, its tracing."""
