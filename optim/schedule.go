package optim

import "math"

// Schedule gives the learning rate of a step, counted from 0.
type Schedule func(step int) float64

// Constant keeps one rate.
func Constant(lr float64) Schedule { return func(int) float64 { return lr } }

// Linear goes in a straight line from one rate to another over a number of steps, and stays there.
func Linear(from, to float64, steps int) Schedule {
	return func(step int) float64 { return from + (to-from)*progress(step, steps) }
}

// Cosine goes along half a cosine wave from one rate to another over a number of steps, and stays there.
func Cosine(from, to float64, steps int) Schedule {
	return func(step int) float64 { return to + (from-to)*(1+math.Cos(math.Pi*progress(step, steps)))/2 }
}

// StepDecay multiplies the rate by a factor every so many steps.
func StepDecay(lr, factor float64, every int) Schedule {
	return func(step int) float64 { return lr * math.Pow(factor, float64(step/max(every, 1))) }
}

// Warmup rises evenly to a schedule's first rate over a number of steps, none of them at zero, and then follows it.
func Warmup(steps int, then Schedule) Schedule {
	return func(step int) float64 {
		if step < steps {
			return then(0) * float64(step+1) / float64(steps)
		}
		return then(step - steps)
	}
}

func progress(step, steps int) float64 {
	if step >= steps {
		return 1
	}
	return float64(max(step, 0)) / float64(steps)
}
