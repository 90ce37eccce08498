"""A workflow as data: reading, editing and writing it, Speed Up's edit, and the trial."""
