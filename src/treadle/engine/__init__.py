"""What decides how a run goes on from launch to launch."""
