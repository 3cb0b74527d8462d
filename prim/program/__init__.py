"""Static programs: build, differentiate, decompose, show and export them."""
