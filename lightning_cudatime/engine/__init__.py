"""One run from its start to its reports. It knows no Trainer."""
