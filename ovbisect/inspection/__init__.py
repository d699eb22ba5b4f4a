"""Looking inside the compiler: graphs, pass traces, profiles and the doctor."""
