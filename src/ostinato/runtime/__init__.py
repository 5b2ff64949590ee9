"""Native code that runs plans and guards inside CPython."""
