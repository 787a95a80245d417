"""What each command does with the layers below. No workflow imports another."""
