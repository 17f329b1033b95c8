"""Looking into stores and rearranging them: the work behind the command line."""
