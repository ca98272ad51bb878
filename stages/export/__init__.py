"""The stages that every export goes through: fit, bundle, validate and deliver. The formats are in stages/forks."""
