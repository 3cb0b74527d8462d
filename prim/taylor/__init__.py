"""High-order operators, on one Taylor-mode interpreter over jaxprs."""
