"""Looking inside: where a step's time goes, what each layer computes, and how runs compare."""
