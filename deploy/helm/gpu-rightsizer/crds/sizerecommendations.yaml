# Helm installs this file once and never upgrades it. After `helm upgrade`, give it to `kubectl apply -f`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sizerecommendations.gpu-rightsizer.io
spec:
  group: gpu-rightsizer.io
  scope: Namespaced
  names:
    kind: SizeRecommendation
    plural: sizerecommendations
    singular: sizerecommendation
    shortNames: [sizerec]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Advice, type: string, jsonPath: .spec.advice}
        - {name: Current, type: string, jsonPath: .spec.summary.current}
        - {name: Advised, type: string, jsonPath: .spec.summary.advised}
        - {name: Saving, type: string, jsonPath: .spec.summary.saving}
        # Not of the type `date`, which kubectl shows as an age and cannot show for the future.
        - {name: Stops, type: string, jsonPath: ".spec.stops[0].at"}
        - {name: Confidence, type: string, jsonPath: .spec.summary.confidence, priority: 1}
        - {name: Left, type: string, jsonPath: ".spec.left[0].code", priority: 1}
      schema:
        openAPIV3Schema:
          type: object
          description: The size that gpu-rightsizer advises for one workload. It is there to be read, and an edit changes nothing else.
          properties:
            spec:
              type: object
              properties:
                workload:
                  type: object
                  properties:
                    kind: {type: string}
                    name: {type: string}
                    pool: {type: boolean, description: The name is what several one-off runs have in common.}
                asOf:
                  type: string
                  format: date-time
                  description: When this was written. The figures in its messages are of that time.
                model: {type: string, enum: [cost, performance]}
                advice: {type: string, description: The one thing to do.}
                summary:
                  type: object
                  description: What `kubectl get` shows. The sizes are the requests of the container that matters most.
                  properties:
                    current: {type: string}
                    advised: {type: string}
                    saving: {type: string}
                    confidence: {type: string}
                saving:
                  type: object
                  description: What the advice frees while the workload runs. It is negative for growth, and absent if unknown.
                  properties:
                    gpus: {type: number, description: Whole cards. A slice is its share of one.}
                    moneyPerHour: {type: number}
                    currency: {type: string}
                stops:
                  type: array
                  description: The objects that will be stopped unless their GPU is used, the soonest first.
                  items:
                    type: object
                    properties:
                      name: {type: string}
                      at: {type: string, format: date-time}
                containers:
                  type: array
                  items:
                    type: object
                    properties:
                      name: {type: string}
                      role: {type: string, description: "Which of the workload's templates has it, such as Worker."}
                      current: &size
                        type: object
                        properties:
                          gpu: {type: string, description: "Such as `1 GPU` or `1g.5gb`."}
                          gpuResource: {type: string, description: The resource name that asks for that GPU.}
                          cpuRequest: {type: string}
                          cpuLimit: {type: string}
                          memoryRequest: {type: string}
                          memoryLimit: {type: string}
                      advised: *size
                      confidence: {type: string, enum: [low, medium, high]}
                      findings: &remarks
                        type: array
                        items:
                          type: object
                          properties:
                            code: {type: string}
                            message: {type: string}
                      alternatives: *remarks
                left:
                  type: array
                  description: Why the automation did not act on it, or took its change back.
                  items:
                    type: object
                    properties:
                      action: {type: string}
                      name: {type: string, description: The workload or one run of a pool.}
                      code: {type: string}
                      message: {type: string}
                      patch: {type: string, description: "For what Git manages: the change to its manifest, as a JSON Patch."}
