"""The stages that judge or change one document at a time."""
