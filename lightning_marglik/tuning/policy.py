"""Every number that steers tuning, with its reason.

They were chosen on the drawn recipes with seeds below 100.
"""

# --- The schedule ---

BURN_IN = 0.1
"""The share of a run before its first update. At first the weights say little about the data."""
LONGEST_BURN_IN = 2
"""In epochs. A long run fits its data early, and may be stopped long before its limit."""
LONGEST_WAIT = 0.5
"""Between updates, as a share of the training so far. Early training changes the fit fastest."""

# --- The budget ---

UPDATES = 10
"""How many a run has room for once they are evenly spaced. Each has a fixed cost."""
SAMPLED = 0.1
"""The share of a run's examples that those updates read between them."""
FEWEST_LABELS = 256
"""In a sample. With fewer, the fit and the effective parameters are mostly noise."""
FEWEST_EXAMPLES = 64
"""In a sample, where each has many labels. One example's pixels or tokens are much alike."""
STAND_IN_EXAMPLES = 512
"""For the stand-in that sets the goal. Its cost is cubic in them."""
NOISE_EXAMPLES = 2048
"""For the stand-in that looks for wrong labels, which needs more. Its kernel then takes 16 MiB."""

# --- The reuse of an estimate ---

MOST_AGE = 2.0
"""The curvature is measured again once training has gone on this many times as long."""
MOST_DRIFT = 10.0
"""It is also measured again once a precision has moved by this factor, which no power law spans."""

# --- The precision and the declared values ---

MOST_FACTOR = 10.0
"""The most that one update multiplies or divides a positive value by."""
PRECISIONS = (1e-16, 1e16)
"""The range in which a precision and its inverse are safe in float32."""
DAMPING = 0.8
"""The share of the way to a fixed point. A whole step swings where the count goes as 1 / λ."""
LEAST_IN_FORCE = 0.02
"""The least share of the prior that a robust loss counts on, since stopping also regularises."""
BEGUN = 0.97
"""The misfit below which a network has begun to fit. 60% wrong labels still allow about 0.85."""
HYPER_RATE = 1 / 25
"""The default hyper-optimizer's rate, as a share of a value's reach. 30 steps then just span it."""
STRIDES = (0.01, 0.15, 0.25)
"""The least, first and largest move of a value inside the network, as a share of its reach."""
STRIDE_FACTORS = (1.3, 0.5)
"""What such a move is multiplied by while its slope keeps its sign, and when that turns."""

# --- The decay ---

GOAL_POWER = 4
"""The goal is the stand-in's left-out misfit to this power. At 3, some augmented runs get worse."""
RESPONSE = 3.0
"""The share of the room that an update adds for each unit of log odds by which the fit is too
close. Wrong labels are memorised within a few epochs, so the decay must come quickly."""
FASTEST = 1 / 500
"""The most that added decay takes of a matrix in a step. Adam's steps stay large as it fits, so
under a faster decay the weights are little more than the last few."""
FASTEST_UNDER_SGD = 1 / 200
"""The same for SGD, whose steps shrink with the gradient."""
FASTEST_LAST_LAYER = 1 / 100
"""The same for the last layer, which sets the confidence and has no features to lose."""
SETTLING = 0.15
"""The share of a run's steps, at its end, whose weights are averaged if decay has been added."""
TOO_STRONG = 2.0
"""How many times the evidence's decay the user's may be. It may serve ends that are not seen."""

# --- Wrong labels ---

MEMORISING = 0.5
"""Labels are left out once the misfit is this far from the least honest one to the stand-in's."""

# --- A precision for each input ---

MOST_RATIO = 1e4
"""Of an input's precision over the shared one. Beyond it an input is as good as gone."""
FASTEST_BY_INPUT = 0.1
"""The most that an input's further decay takes of its weights in a step. More diverges."""
HASTE = (0.1, 3.0)
"""Multiplies a feature's further decay: a classifier loses accuracy, and a regression is slow."""
UNIT_HASTE = (20, 100)
"""For hidden units: the weights per effective parameter at which it is 1, and its largest value."""
SPARED_UNITS = 0.45
"""The share of hidden units that get no further decay. Units can stand in for each other."""
SWEEP_MISFIT = 0.5
"""Inputs are swept once the misfit is below this. Before that, idle may mean not yet learnt."""
SWEEP_RATIO = 300
"""What a wholly idle input's ratio is raised by, to erase its random first weights."""
IDLE_SHARES = (0.47, 0.62)
"""Idle inputs' share of the effective parameters at which a sweep begins, and is whole."""
