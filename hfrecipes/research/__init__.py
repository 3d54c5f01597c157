"""One folder for each research system. The core never imports them: they register their architectures with it."""
