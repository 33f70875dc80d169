"""One pass of every action that the policy enables, with nobody at the keyboard."""
