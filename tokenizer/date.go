package tokenizer

import (
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/ardanlabs/jinja"
)

var dateDirective = regexp.MustCompile(`%-?.?`)

// formatTrainingDate stands in for strftime_now in training, where today's date would give a run other tokens when it
// resumes tomorrow. The date is the one that Llama 3's templates fall back on.
func formatTrainingDate(args []jinja.Value, _ map[string]jinja.Value) (_ jinja.Value, err error) {
	if len(args) != 1 || !args[0].IsString() {
		return jinja.None(), errors.New("strftime_now takes one format")
	}
	layouts := map[string]string{
		"%Y": "2006", "%y": "06", "%m": "01", "%-m": "1", "%B": "January", "%b": "Jan", "%d": "02", "%-d": "2",
		"%A": "Monday", "%a": "Mon", "%H": "15", "%I": "03", "%M": "04", "%S": "05", "%p": "PM", "%F": time.DateOnly, "%%": "%",
	}
	date := time.Date(2024, time.July, 26, 0, 0, 0, 0, time.UTC)
	text := dateDirective.ReplaceAllStringFunc(args[0].AsString(), func(directive string) string {
		if layouts[directive] == "" {
			err = fmt.Errorf("strftime_now: %w", unsupported("directive", directive))
		}
		return date.Format(layouts[directive])
	})
	return jinja.NewString(text), err
}
