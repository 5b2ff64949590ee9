"""Every private torch name that the project uses, in one module for each topic."""
