"""Everything before the attack: sampling, the clean pass, class mapping and checks."""
