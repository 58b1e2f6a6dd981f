"""Running a plan's stages; the job; the round loop; the run folder."""
