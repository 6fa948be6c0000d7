"""The rewrites, a module for each library. Importing one adds its operators to the registry."""
