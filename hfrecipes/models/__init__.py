"""Loading, adapting and exporting models, and the hardware that they run on."""
