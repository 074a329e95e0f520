AWSTemplateFormatVersion: "2010-09-09"
Description: An evalfleet fleet - spot workers that scale to zero, a control instance for Redis, and a private bucket.

Parameters:
  Repository:
    Type: String
    Description: The git URL of evalfleet. It goes into user data, so it cannot hold a password.
    AllowedPattern: https://[A-Za-z0-9._~:/-]+
    ConstraintDescription: must be an https:// URL with no credentials in it
  Revision:
    Type: String
    Description: A tag or a commit. With a branch, workers that start later may run other code.
    AllowedPattern: "[A-Za-z0-9._/-]+"
  WorkerSetup:
    Type: String
    Default: "true"
    MinLength: 1
    Description: Shell commands, run as root, that install agent CLIs and toolchains. Put no secret here.
  MinWorkers: {Type: Number, Default: 0, MinValue: 0}
  MaxWorkers: {Type: Number, Default: 10, MinValue: 1}
  Slots: {Type: Number, Default: 2, MinValue: 1, MaxValue: 256, Description: Concurrent trials per worker.}
  WorkerCpus: {Type: Number, Default: 4, MinValue: 2}
  WorkerMemoryMiB: {Type: Number, Default: 16384, MinValue: 2048}
  WorkerDiskGiB: {Type: Number, Default: 60, MinValue: 20}
  Image:
    Type: AWS::SSM::Parameter::Value<AWS::EC2::Image::Id>
    Default: /aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
    Description: An SSM parameter that names an x86-64 Ubuntu image for the workers.

Resources:
  # The network. Instances have public addresses to avoid a NAT gateway, and accept no external connections.
  Vpc:
    Type: AWS::EC2::VPC
    Properties: {CidrBlock: 10.42.0.0/16, EnableDnsHostnames: true}
  Gateway:
    Type: AWS::EC2::InternetGateway
  GatewayAttachment:
    Type: AWS::EC2::VPCGatewayAttachment
    Properties: {VpcId: !Ref Vpc, InternetGatewayId: !Ref Gateway}
  Routes:
    Type: AWS::EC2::RouteTable
    Properties: {VpcId: !Ref Vpc}
  InternetRoute:
    Type: AWS::EC2::Route
    DependsOn: GatewayAttachment
    Properties: {RouteTableId: !Ref Routes, DestinationCidrBlock: 0.0.0.0/0, GatewayId: !Ref Gateway}
  SubnetA:
    Type: AWS::EC2::Subnet
    Properties:
      VpcId: !Ref Vpc
      CidrBlock: 10.42.0.0/20
      AvailabilityZone: !Select [0, !GetAZs ""]
      MapPublicIpOnLaunch: true
  SubnetB:
    Type: AWS::EC2::Subnet
    Properties:
      VpcId: !Ref Vpc
      CidrBlock: 10.42.16.0/20
      AvailabilityZone: !Select [1, !GetAZs ""]
      MapPublicIpOnLaunch: true
  RoutesA:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Properties: {SubnetId: !Ref SubnetA, RouteTableId: !Ref Routes}
  RoutesB:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Properties: {SubnetId: !Ref SubnetB, RouteTableId: !Ref Routes}
  WorkerFirewall:
    Type: AWS::EC2::SecurityGroup
    Properties: {GroupDescription: Workers accept no connections, VpcId: !Ref Vpc}
  ControlFirewall:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: Only workers reach Redis
      VpcId: !Ref Vpc
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 6379, ToPort: 6379, SourceSecurityGroupId: !Ref WorkerFirewall}

  # The store and the secrets.
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        {BlockPublicAcls: true, BlockPublicPolicy: true, IgnorePublicAcls: true, RestrictPublicBuckets: true}
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: {SSEAlgorithm: AES256}
      LifecycleConfiguration:
        Rules:
          - {Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}}
  BucketNeedsTls:
    Type: AWS::S3::BucketPolicy
    Properties:
      Bucket: !Ref Bucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
            Condition: {Bool: {aws:SecureTransport: "false"}}
  BrokerPassword:
    Type: AWS::SecretsManager::Secret
    Properties:
      Description: Redis's password
      GenerateSecretString: {PasswordLength: 48, ExcludePunctuation: true}
  ModelKeys:
    Type: AWS::SecretsManager::Secret
    Properties:
      Description: A JSON object of environment variables, which each worker reads when it first boots
      SecretString: "{}"

  # IAM policies and roles.
  StorePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Read and write runs, and delete no evidence or grade
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: s3:ListBucket, Resource: !GetAtt Bucket.Arn}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:AbortMultipartUpload]
            Resource: !Sub ${Bucket.Arn}/*
          - Effect: Allow
            Action: s3:DeleteObject
            Resource:
              - !Sub ${Bucket.Arn}/doctor-*
              - !Sub ${Bucket.Arn}/runs/*/stop.json
              - !Sub ${Bucket.Arn}/locks/*
              - !Sub ${Bucket.Arn}/runs/*/running/*
              - !Sub ${Bucket.Arn}/runs/*/live/*
              # A resume regenerates a corrupt summary.
              - !Sub ${Bucket.Arn}/runs/*/results.json
              - !Sub ${Bucket.Arn}/runs/*/trials.jsonl
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [!Ref StorePolicy]
      Policies:
        - PolicyName: secrets
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: secretsmanager:GetSecretValue, Resource: [!Ref BrokerPassword, !Ref ModelKeys]}
  ControlRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      Policies:
        - PolicyName: control
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: secretsmanager:GetSecretValue, Resource: !Ref BrokerPassword}
              - Effect: Allow
                Action:
                  - autoscaling:SetDesiredCapacity
                  - autoscaling:SetInstanceProtection
                  - autoscaling:SuspendProcesses
                  - autoscaling:TerminateInstanceInAutoScalingGroup
                Resource: !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/${AWS::StackName}-workers
              # Describe actions cannot be limited to one group. The rest lets Session Manager forward Redis's port.
              - Effect: Allow
                Action:
                  - autoscaling:DescribeAutoScalingGroups
                  - autoscaling:DescribeScalingActivities
                  - ssm:UpdateInstanceInformation
                  - ssmmessages:CreateControlChannel
                  - ssmmessages:CreateDataChannel
                  - ssmmessages:OpenControlChannel
                  - ssmmessages:OpenDataChannel
                Resource: "*"
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {Roles: [!Ref WorkerRole]}
  ControlProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {Roles: [!Ref ControlRole]}

  # Redis and the autoscaler. If installing them fails, so does the stack.
  ControlSignal:
    Type: AWS::CloudFormation::WaitConditionHandle
  ControlTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        # Looked up at launch. A parameter is looked up at every update, and a newer image would replace Redis.
        ImageId: resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
        InstanceType: t3.small
        IamInstanceProfile: {Arn: !GetAtt ControlProfile.Arn}
        MetadataOptions: {HttpTokens: required, HttpPutResponseHopLimit: 1}
        BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 16, VolumeType: gp3, Encrypted: true}}]
        UserData:
          Fn::Base64: !Sub |
            #!/bin/sh
            set -eu
            status=FAILURE
            signal() {
              printf '{"Status":"%s","UniqueId":"control","Data":"-","Reason":"See its console output"}' "$status" |
                curl --silent --request PUT --header Content-Type: --data-binary @- '${ControlSignal}'
            }
            trap signal EXIT
            export AWS_DEFAULT_REGION=${AWS::Region}
            git clone '${Repository}' /usr/local/src/evalfleet
            cd /usr/local/src/evalfleet
            git checkout '${Revision}'
            deploy/install.sh
            apt-get install -qy -o DPkg::Lock::Timeout=600 redis-server
            /opt/evalfleet/bin/python deploy/aws/write_secrets.py /etc/evalfleet/secrets.env \
              --broker-host 127.0.0.1 --broker-secret '${BrokerPassword}' --redis-conf /etc/redis/evalfleet.conf
            chown redis /etc/redis/evalfleet.conf
            echo 'include /etc/redis/evalfleet.conf' >>/etc/redis/redis.conf
            cat >/etc/evalfleet/settings.env <<END
            AWS_DEFAULT_REGION=${AWS::Region}
            GROUP=${AWS::StackName}-workers
            SLOTS=${Slots}
            END
            systemctl restart redis-server
            systemctl enable --now evalfleet-autoscale
            status=SUCCESS
  Control:
    Type: AWS::EC2::Instance
    DependsOn: [InternetRoute, RoutesA]
    Properties:
      LaunchTemplate: {LaunchTemplateId: !Ref ControlTemplate, Version: !GetAtt ControlTemplate.LatestVersionNumber}
      SubnetId: !Ref SubnetA
      SecurityGroupIds: [!Ref ControlFirewall]
      Tags: [{Key: Name, Value: !Sub "${AWS::StackName}-control"}]
  ControlReady:
    Type: AWS::CloudFormation::WaitCondition
    DependsOn: Control
    Properties: {Handle: !Ref ControlSignal, Timeout: "1200"}

  # The workers.
  WorkerTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        ImageId: !Ref Image
        IamInstanceProfile: {Arn: !GetAtt WorkerProfile.Arn}
        SecurityGroupIds: [!Ref WorkerFirewall]
        MetadataOptions: {HttpTokens: required, HttpPutResponseHopLimit: 1}
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: !Ref WorkerDiskGiB, VolumeType: gp3, Encrypted: true}}
        UserData:
          Fn::Base64: !Sub |
            #!/bin/sh
            set -eu
            # For WorkerSetup: cloud-init sets no HOME, and the daily upgrade may hold apt's lock at first boot.
            export AWS_DEFAULT_REGION=${AWS::Region} HOME=/root DEBIAN_FRONTEND=noninteractive
            echo 'DPkg::Lock::Timeout "600";' >/etc/apt/apt.conf.d/90evalfleet
            git clone '${Repository}' /usr/local/src/evalfleet
            cd /usr/local/src/evalfleet
            git checkout '${Revision}'
            deploy/install.sh
            (
            ${WorkerSetup}
            )
            /opt/evalfleet/bin/python deploy/aws/write_secrets.py /etc/evalfleet/secrets.env \
              --broker-host '${Control.PrivateIp}' --broker-secret '${BrokerPassword}' --keys-secret '${ModelKeys}'
            cat >/etc/evalfleet/settings.env <<END
            AWS_DEFAULT_REGION=${AWS::Region}
            EVALFLEET_STORE=s3://${Bucket}
            EVALFLEET_WORKER_NAME=$(cat /var/lib/cloud/data/instance-id)
            SLOTS=${Slots}
            END
            systemctl enable --now evalfleet-worker evalfleet-spot
  Workers:
    Type: AWS::AutoScaling::AutoScalingGroup
    DependsOn: [ControlReady, RoutesB]
    Properties:
      AutoScalingGroupName: !Sub ${AWS::StackName}-workers
      # No desired capacity, since a stack update would reset it.
      MinSize: !Ref MinWorkers
      MaxSize: !Ref MaxWorkers
      VPCZoneIdentifier: [!Ref SubnetA, !Ref SubnetB]
      # Only the autoscaler knows which instances are idle.
      NewInstancesProtectedFromScaleIn: true
      CapacityRebalance: false
      MixedInstancesPolicy:
        InstancesDistribution:
          OnDemandPercentageAboveBaseCapacity: 0
          SpotAllocationStrategy: price-capacity-optimized
        LaunchTemplate:
          LaunchTemplateSpecification:
            LaunchTemplateId: !Ref WorkerTemplate
            Version: !GetAtt WorkerTemplate.LatestVersionNumber
          Overrides:
            - InstanceRequirements:
                VCpuCount: {Min: !Ref WorkerCpus, Max: !Ref WorkerCpus}
                MemoryMiB: {Min: !Ref WorkerMemoryMiB}
                CpuManufacturers: [intel, amd]
                InstanceGenerations: [current]
                AcceleratorCount: {Max: 0}
      Tags: [{Key: Name, Value: !Sub "${AWS::StackName}-worker", PropagateAtLaunch: true}]

Outputs:
  Store:
    Value: !Sub s3://${Bucket}
  StorePolicy:
    Description: Attach this policy to principals that start runs.
    Value: !Ref StorePolicy
  Control:
    Description: Forward its port 6379 with Session Manager.
    Value: !Ref Control
  BrokerPassword:
    Description: The secret that holds Redis's password.
    Value: !Ref BrokerPassword
  ModelKeys:
    Description: The secret to put model keys in.
    Value: !Ref ModelKeys
