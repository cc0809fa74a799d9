package train

import (
	"bytes"
	"maps"
	"os"
	"reflect"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/sherd-ml/sherd/internal/command"
)

const settingsHeading = `# The settings of this run, with its defaults worked out. Null leaves a flag to its default.
# To repeat the run: sherd train --config THIS_FILE --out ANOTHER_FOLDER
`

// resolved returns the options with what the run has chosen, and with paths that hold in any working folder.
func (r *run) resolved() Options {
	o := r.opts
	o.Setup, o.EvalEvery, o.Data.MicroBatch = o.WithDefaults(), r.evalEvery(), r.microBatch
	if o.isOpen {
		o.Parallel = r.Parallel
	}
	if o.Interleave == 0 {
		o.Interleave = max(r.Interleave, 1)
	}
	if o.isAuto() {
		o.Setup = r.layout().on(o.Setup)
		o.Hardware, o.RanksPerHost = "", 0
	}
	if o.Epochs == 0 {
		o.Steps = r.state.Steps
	}
	if r.state.Whole && (r.set.Stats().Examples > 0 || r.validation != nil && r.validation.Stats().Examples > 0) {
		o.Data.Seq = 0 // no number says that examples stay whole
	}
	if here, err := os.Getwd(); err == nil {
		o.Out, o.Method = pathFrom(here, o.Out), o.anchored(here)
		for name, field := range o.flags() {
			anchor(here, name, field)
		}
	}
	return o
}

// settings lists every flag of the command. A program's run has only those that a resume takes, and its length.
func (r *run) settings() (all []command.Setting) {
	o := r.resolved()
	if o.listFlags != nil {
		return o.listFlags(o)
	}
	fields := o.flags()
	fields["steps"], fields["epochs"], fields["micro-batch"] = &o.Steps, &o.Epochs, &o.Data.MicroBatch
	for name, value := range o.settled() {
		fields[name] = &value
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		s, field := command.Setting{Name: name}, reflect.ValueOf(fields[name]).Elem()
		if !field.IsZero() || field.Kind() == reflect.Float64 {
			s.Value = reflect.Indirect(field).Interface()
		}
		all = append(all, s)
	}
	return all
}

// writeSettings, like the other logs, ends no run by failing.
func (r *run) writeSettings() {
	text := bytes.NewBufferString(settingsHeading)
	for _, s := range r.settings() {
		entry, _ := yaml.Marshal(map[string]any{s.Name: s.Value}) // it takes all such values
		text.Write(entry)
	}
	if err := r.folder.publishFile(settingsFile, text.Bytes(), r.monitor); err != nil {
		r.monitor.warnf("%s was not written: %v", settingsFile, err)
	}
}
