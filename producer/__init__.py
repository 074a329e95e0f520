"""The API and the command line: planning runs, dispatching them and following them."""
