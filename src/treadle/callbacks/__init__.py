"""What watches or steers a run from outside its loop."""
