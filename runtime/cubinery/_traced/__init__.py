"""The operations as torch operators. Importing a module of this folder imports torch."""
