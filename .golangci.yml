version: "2"
run:
  build-tags: [e2e]
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - funlen
    - gocognit
    - gocritic
    - intrange
    - misspell
    - modernize
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    depguard:
      rules:
        no-kubernetes:
          files: ["**/internal/dataplane/**", "**/internal/planner/**", "**/internal/model/**", "!$test"]
          deny:
            - pkg: k8s.io
              desc: the plan and the data planes know nothing of Kubernetes
        kernel-bindings:
          files: ["**/internal/linux/**", "!$test"]
          deny:
            - pkg: sluice/internal/model
              desc: kernel bindings know nothing of Services
        light:
          deny:
            - pkg: k8s.io/client-go/kubernetes
              desc: it links every API group into each node's memory
    funlen:
      lines: 70
      statements: 45
    gocognit:
      min-complexity: 20
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      - path: _test\.go
        linters: [funlen] # tables of cases
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [sluice]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
