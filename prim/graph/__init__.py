"""What an equation is: its traits, its bodies and its dataflow. Every tool asks here."""
