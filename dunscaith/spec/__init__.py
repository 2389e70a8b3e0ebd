"""The job file and the settings: their models, and the code that reads and checks them."""
