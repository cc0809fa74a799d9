version: "2"
linters:
  default: standard
  enable: [errorlint, misspell, unconvert, copyloopvar, nolintlint]
  settings:
    govet:
      # Tensor storage is off the Go heap, so its addresses are integers.
      disable: [unsafeptr]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
